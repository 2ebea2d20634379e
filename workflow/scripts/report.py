from upsafe.stages.report import report

from upsafe.stages.job import run

if __name__ == "__main__":
    run(report)
