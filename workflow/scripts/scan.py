from upsafe.steps.job import run
from upsafe.steps.scan import scan_layers

if __name__ == "__main__":
    run(scan_layers)
