"""`python -m dclmdb_ext.backtest`, and `backtest.main(flags)` from Python."""

import sys

from dclmdb_ext.cli.backtest import main

if __name__ == "__main__":
    sys.exit(main())
