import sys

try:
    from detection.cli import main
except KeyboardInterrupt:
    sys.exit(130)
sys.exit(main())
