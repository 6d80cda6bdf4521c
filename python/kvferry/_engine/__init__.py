"""What the connectors for all engines share. Nothing here imports an engine.

An engine has one scheduler, which knows requests and block tables, and a worker on each rank, which
knows tensors. The scheduler sends `StepOrders` (orders.py), and each rank's `ConnectorWorker`
(worker.py) carries them out.
"""

import logging

logger = logging.getLogger("kvferry.engine")
