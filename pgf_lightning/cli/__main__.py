import sys

from pgf_lightning.cli import main

sys.exit(main())
