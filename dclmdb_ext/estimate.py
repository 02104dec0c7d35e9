"""`python -m dclmdb_ext.estimate`, and `estimate.main(flags)` from Python."""

import sys

from dclmdb_ext.cli.estimate import main

if __name__ == "__main__":
    sys.exit(main())
