import sys

from localneuron.cli.neuron_parallel_compile.cli import main

if __name__ == "__main__":
    sys.exit(main())
