"""BatchNorm subclasses that inject faults during training. Workers load them as plugins."""

import os
import signal
import time
from pathlib import Path

import torch


class _FaultyNorm(torch.nn.BatchNorm2d):
    def forward(self, x):
        if self.training and self.num_batches_tracked > 0:
            self.inject_fault()
        return super().forward(x)


class BlockingNorm(_FaultyNorm):
    """Blocks after the first step while the file `BLOCK_FILE` exists."""

    def inject_fault(self):
        block_file = Path(os.environ["BLOCK_FILE"])
        if block_file.exists():
            block_file.with_name(f"blocked-{os.getpid()}").touch()
        while block_file.exists():
            time.sleep(0.02)


class KillingNorm(_FaultyNorm):
    def inject_fault(self):
        os.kill(os.getppid(), signal.SIGKILL)
        time.sleep(600)


class BrokenNorm(_FaultyNorm):
    def inject_fault(self):
        print("about to break")
        raise ZeroDivisionError("on purpose")
