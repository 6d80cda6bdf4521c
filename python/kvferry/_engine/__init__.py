"""What every engine's connector needs. Nothing here imports an engine.

An engine has one scheduler, which knows requests and block tables, and a worker on each rank, which
knows tensors. The scheduler gives `orders`, and each `worker` carries them out.
"""

import logging

logger = logging.getLogger("kvferry.engine")
