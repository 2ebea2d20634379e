from upsafe.stages.job import run
from upsafe.stages.kernel import build_kernel

if __name__ == "__main__":
    run(build_kernel)
