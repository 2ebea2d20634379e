from upsafe.steps.job import run
from upsafe.steps.kernel import build_kernel

if __name__ == "__main__":
    run(build_kernel)
