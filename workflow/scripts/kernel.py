from upsafe.stages.kernel import build_kernel
from upsafe.stages.job import run

if __name__ == "__main__":
    run(build_kernel)
