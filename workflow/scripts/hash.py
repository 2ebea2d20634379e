from upsafe.stages.hash import hash_model, hash_source, select_rows, split
from upsafe.stages.job import run

if __name__ == "__main__":
    run(hash_model, hash_source, select_rows, split)
