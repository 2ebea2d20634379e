from upsafe.stages.examples import split
from upsafe.stages.hash import hash_model, hash_source
from upsafe.stages.job import run
from upsafe.stages.rows import attack_rows, select_rows

if __name__ == "__main__":
    run(attack_rows, hash_model, hash_source, select_rows, split)
