from upsafe.stages.scan import scan_layers
from upsafe.stages.job import run

if __name__ == "__main__":
    run(scan_layers)
