from upsafe.steps.export import export_bundles
from upsafe.steps.job import run

if __name__ == "__main__":
    run(export_bundles)
