import sys

from opwire.cli import main

sys.exit(main())
