"""The one logger that every package writes to. Users know it by the name `detection`."""

import logging

log = logging.getLogger("detection")
