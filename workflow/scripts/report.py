from upsafe.stages.job import run
from upsafe.stages.report import report

if __name__ == "__main__":
    run(report)
