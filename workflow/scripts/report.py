from upsafe.steps.job import run
from upsafe.steps.report import report

if __name__ == "__main__":
    run(report)
