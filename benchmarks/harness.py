"""What the benchmark commands share: their command line, clocks, memory gauge and Markdown."""

import argparse
import multiprocessing
import os
import platform
import subprocess
import sys
import threading
import time
import traceback
from concurrent.futures import ProcessPoolExecutor
from unittest.mock import patch

import gpflow
import psutil
import tensorflow as tf


class Options(argparse.Namespace):
    def size(self, full, quick):
        return quick if self.quick else full


def run_cases(parser, cases, heading):
    """Call the cases named, or all, with the options. A failure spares the others."""
    parser.add_argument("cases", nargs="*", help=f"any of: {', '.join(cases)} (default: all)")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to see that it runs")
    options = parser.parse_intermixed_args(namespace=Options())
    if unknown := [name for name in options.cases if name not in cases]:
        parser.error(f"unknown: {', '.join(unknown)}. Choose from: {', '.join(cases)}")
    sys.stdout.reconfigure(line_buffering=True)
    print(
        f"{os.cpu_count()} cores ({platform.machine()}), "
        f"{psutil.virtual_memory().total / 2**30:.0f} GB, Python {platform.python_version()}, "
        f"GPflow {gpflow.__version__}, TensorFlow {tf.__version__}.\n"
    )
    if options.quick:
        print("**Quick run: the sizes are tiny, so the figures and verdicts mean nothing.**\n")
    heading()
    failed = []
    for name in options.cases or cases:
        try:
            _, seconds = timed(cases[name], options)
            print(f"({name} took {seconds:.0f} s)", file=sys.stderr)
        except Exception:
            traceback.print_exc()
            failed.append(name)
    if failed:
        print(f"\n**Failed to run: {', '.join(failed)}.**")
        sys.exit(1)


def timed(function, *arguments, **options):
    """The result of one call, and its seconds."""
    start = time.perf_counter()
    result = function(*arguments, **options)
    return result, time.perf_counter() - start


def typical(function, budget=0.5):
    """The median seconds of as many calls as fit the budget, and of at least one."""
    times = []
    while sum(times) < budget:
        times.append(timed(function)[1])
    return sorted(times)[len(times) // 2]


def each_in_a_loop(function, parts):
    """Results for a sample of parts, and the seconds for one, without the process's warm-up."""
    first = function(parts[0])
    rest, seconds = timed(lambda: [function(part) for part in parts[1:]])
    return [first, *rest], seconds / len(rest)


def resident_mb():
    return psutil.Process().memory_info().rss / 2**20


def measured(function):
    """The result of one call, its seconds, and the most MB that it added to the process."""
    seen, done = [resident_mb()], threading.Event()

    def watch():
        while not done.wait(0.01):
            seen.append(resident_mb())

    threading.Thread(target=watch, daemon=True).start()
    try:
        result, seconds = timed(function)
    finally:
        done.set()
    return result, seconds, max(*seen, resident_mb()) - seen[0]


def in_fresh_process(function, *arguments):
    """A call that finds nothing traced, cached or allocated by earlier cases."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def in_version(folder, function, *arguments):
    """The same, on the package in another checkout if `folder` is one."""
    with patch.object(sys, "path", [folder, *sys.path] if folder else sys.path):
        return in_fresh_process(function, *arguments)


def import_seconds():
    """What `import gpflow` takes in a new process, and what this package then adds."""
    script = (
        "from time import perf_counter as now; a = now(); import gpflow; b = now(); "
        "import gpflow_modular; print(b - a, now() - b)"
    )
    return [float(word) for word in subprocess.check_output([sys.executable, "-c", script]).split()]


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |")


def header(*cells):
    row(*cells)
    row(*["---"] * len(cells))


def verdict(met):
    return "met" if met else "**missed**"


def duration(seconds):
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{digits(seconds * scale)} {unit}"


def ratio(value):
    return f"{digits(value)}×" if value >= 0.1 else f"1/{digits(1 / value)}"


def digits(value):
    """Three significant digits, and never an exponent for a large number."""
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
