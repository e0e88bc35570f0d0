"""Runs both ops and the exchanges with one process for each GPU, so that workspaces use CUDA IPC.

The hardware script runs it, with the root and `tests/` on PYTHONPATH. In a rehearsal each process
has two CPU devices. The interpreter joins only those, so calls with more peers take the reference.
"""

import argparse
import sys

from examples import cluster


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int)
    parser.add_argument("--rehearse", action="store_true")
    parser.add_argument("--join", action="store_true", help="be one of the processes")
    args = parser.parse_args()
    if not args.join:
        cluster.run([*sys.argv, "--join"], args.count, 2 if args.rehearse else None)
        print(f"{args.count} processes agree with the oracles")
        return
    with cluster.joined():
        # Importing the tests' helpers starts JAX's backend, which had to wait for the others.
        from processes import checks

        checks.check_both_ops("reference" if args.rehearse else "cuda")
        checks.check_exchanges("interpret" if args.rehearse else "cuda")


if __name__ == "__main__":
    main()
