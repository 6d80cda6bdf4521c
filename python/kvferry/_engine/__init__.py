"""What the connectors for all engines share. Nothing here imports an engine.

vLLM has one scheduler, which knows requests and block tables, and a worker on each rank, which
knows tensors. The scheduler sends `StepOrders` (orders.py), and each rank's `ConnectorWorker`
(worker.py) carries them out. SGLang has a scheduler on each rank, which needs no such messages.
"""

import logging

logger = logging.getLogger("kvferry.engine")
