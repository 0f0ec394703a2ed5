"""A worker that reports a GPU, and trains on the CPU in this process."""

from concurrent.futures import Future
from dataclasses import replace

from sealtune_objectives.planning import DeviceInfo
from sealtune_objectives.worker import Worker

GPU = DeviceInfo("cuda:0", has_bfloat16=False, can_compile=True, memory_bytes=80 << 30)


class FakeGpuWorker(Worker):
    """A replacement for `WorkerProcess` that reports a GPU."""

    is_in_process = False
    fallback_reason = None
    sequential_epochs = 0
    job_count = 0

    def call(self, method, *arguments):
        future = Future()
        future.set_result(getattr(self, method)(*arguments))
        return future

    def set_report_listener(self, listener):
        self.channel.listener = listener

    def close(self):
        pass

    def list_devices(self, setting):
        return [*super().list_devices("cpu"), GPU]

    def load(self, trainer_factory, plan, seed):
        self._trainer = trainer_factory(replace(plan, device="cpu"), seed)
        return replace(self._trainer.plan, fallback_reason=self.fallback_reason) if self.fallback_reason else plan

    def advance(self, jobs, epochs, cancelled):
        self.sequential_epochs += epochs
        self.job_count += len(jobs)
        return super().advance(jobs, epochs, cancelled)
