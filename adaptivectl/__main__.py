"""`python -m adaptivectl`."""

from .cli import main

raise SystemExit(main())
