from upsafe.stages.job import run
from upsafe.stages.scan import scan_layers

if __name__ == "__main__":
    run(scan_layers)
