from upsafe.run.execute import run_job
from upsafe.steps.report import ExportBundles, Report

if __name__ == "__main__":
    run_job(ExportBundles, Report)
