"""The experiments of the Modular GP and HetMOGP papers, as Markdown tables.

The data folder holds banana, sunspots, airline_2008, london_houses and mnist_zeros_ones, each as
a `.csv.gz` file. Each table's caption says where its data comes from.
"""

import argparse

from experiments import multi_output, single_output, toy
from harness import run_cases

EXPERIMENTS = {
    "toy": toy.concatenation,
    "distributed-1e4": toy.distributed(50, seeds=3),
    "distributed-1e5": toy.distributed(500, seeds=3),
    "distributed-1e6": toy.distributed(5000, seeds=2),
    "pyramid": toy.pyramid,
    "banana": single_output.banana,
    "airline": single_output.airline,
    "london": multi_output.london,
    "london-transfer": multi_output.transfer,
    "mnist-zero": single_output.mnist(0),
    "mnist-one": single_output.mnist(1),
    "sunspots": single_output.sunspots,
    "gap": multi_output.gap,
    "london-hetmogp": multi_output.hetmogp_london,
}

LEGEND = """\
Cells are the mean ± standard deviation over seeds. NLPD is in nats a held-out row, which is not
the scale of the papers' own figures. For classes, RMSE and MAE are of the predicted probability.
Seconds are for all training, with tracing: a meta-GP's and an ensemble's include their modules'.
"""

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="the data folder")
    parser.add_argument("--seeds", type=int, help="default: 3, and fewer for large experiments")
    run_cases(parser, EXPERIMENTS, lambda: print(LEGEND))
