"""The package's speed, scaling and memory targets, beside stock GPflow, as one Markdown table."""

import argparse

from harness import run_cases
from targets import features, merging, mixed, modules, outputs, prediction, scaling, table

CASES = {
    "modules": modules.gaussian,
    "bernoulli": modules.bernoulli,
    "tables": modules.real_tables,
    "bound": merging.against_printed_bound,
    "meta-growth": merging.more_modules,
    "regions": scaling.many_regions,
    "add": merging.daily_add,
    "pooled": merging.fewer_rows,
    "million": merging.million_rows,
    "million-pooled": merging.million_pooled,
    "airline": merging.airline,
    "mixed": mixed.against_switched_likelihood,
    "outputs": outputs.more_outputs,
    "london": outputs.london,
    "predict": prediction.speed,
    "few-rows": prediction.few_rows,
    "intervals": prediction.count_intervals,
    "predict-memory": prediction.memory,
    "tenfold": scaling.tenfold,
    "features": features.tenfold,
    "loop": scaling.many_fits,
    "small": modules.small_job,
    "import": modules.importing,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", metavar="FOLDER", help="the folder with the real data")
    parser.add_argument("--torch", metavar="PYTHON", help="an interpreter that has GPyTorch")
    parser.add_argument("--released", metavar="FOLDER", help="a checkout of version 0.1.0")
    run_cases(parser, CASES, table.heading)
