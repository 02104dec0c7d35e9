"""`python -m dclmdb_ext.train`, and `train.main(flags)` from Python."""

import sys

from dclmdb_ext.cli.train import main

if __name__ == "__main__":
    sys.exit(main())
