"""A simulated process: an event loop on the fake clock that pauses its tasks at each boundary.

It runs only when the simulation calls it, so the seed determines every interleaving.
"""

import asyncio
import contextvars
import heapq
from collections import deque
from itertools import count


class ScheduledCall:
    def __init__(self, callback, args, context):
        self.callback, self.args = callback, args
        self.context = context or contextvars.copy_context()

    def cancel(self):
        self.callback = None


class SimulatedProcess(asyncio.AbstractEventLoop):
    def __init__(self, clock, pauses=True):
        self.clock, self.pauses = clock, pauses
        self.paused_tasks = []  # (boundary name, future) for each paused task
        self.transaction_tasks = set()  # they never pause, so a transaction is atomic
        self._ready, self._timers, self._tasks, self._timer_numbers = deque(), [], {}, count()

    async def pause_at_boundary(self, name):
        """Pause until `release_task`. Return whether the next operation should fail."""
        if not self.pauses or asyncio.current_task() in self.transaction_tasks:
            return False
        entry = name, self.create_future()
        self.paused_tasks.append(entry)
        try:
            return await entry[1]
        finally:
            self.paused_tasks.remove(entry)

    def release_task(self, entry, has_fault):
        entry[1].set_result(has_fault)
        self.run_ready_tasks()

    def run_ready_tasks(self):
        """Run until every task is paused at a boundary or waits for a timer."""
        previous_loop = asyncio._get_running_loop()
        asyncio._set_running_loop(self)
        try:
            while self._timers and self._timers[0][0] <= self.time():
                self._ready.append(heapq.heappop(self._timers)[2])
            while self._ready:
                if (call := self._ready.popleft()).callback:
                    call.context.run(call.callback, *call.args)
        finally:
            asyncio._set_running_loop(previous_loop)

    def run_to_completion(self, coroutine):
        task = self.create_task(coroutine)
        self.run_ready_tasks()
        return task.result()

    def kill(self):
        """Cancel every task at its boundary, so that nothing more is stored or sent."""
        while self._tasks:
            for task in list(self._tasks):
                task.cancel()
            self.run_ready_tasks()

    # The subset of the event loop interface that tasks, locks and timeouts need.

    def time(self):
        return self.clock.get_monotonic_time()

    def call_soon(self, callback, *args, context=None):
        self._ready.append(call := ScheduledCall(callback, args, context))
        return call

    def call_at(self, when, callback, *args, context=None):
        heapq.heappush(
            self._timers,
            (when, next(self._timer_numbers), call := ScheduledCall(callback, args, context)),
        )
        return call

    def call_later(self, delay, callback, *args, context=None):
        return self.call_at(self.time() + delay, callback, *args, context=context)

    def create_future(self):
        return asyncio.Future(loop=self)

    def create_task(self, coroutine, **options):
        task = asyncio.Task(coroutine, loop=self, **options)
        self._tasks[task] = None
        task.add_done_callback(self._tasks.pop)
        return task

    def get_debug(self):
        return False

    def call_exception_handler(self, context):
        pass  # a killed process leaves exceptions that are never retrieved
