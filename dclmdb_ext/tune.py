"""`python -m dclmdb_ext.tune`, and `tune.main(flags)` from Python."""

import sys

from dclmdb_ext.cli.tune import main

if __name__ == "__main__":
    sys.exit(main())
