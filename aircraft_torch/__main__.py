"""`python -m aircraft_torch` is `aircraft-torch`, in the form that `torchrun -m` can start."""

import sys

from aircraft_torch.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
