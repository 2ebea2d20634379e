from upsafe.steps.examples import split
from upsafe.steps.hash import hash_model, hash_source
from upsafe.steps.job import run
from upsafe.steps.rows import attack_rows, select_rows

if __name__ == "__main__":
    run(attack_rows, hash_model, hash_source, select_rows, split)
