from upsafe.stages.export import export_bundles
from upsafe.stages.job import run

if __name__ == "__main__":
    run(export_bundles)
