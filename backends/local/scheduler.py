"""Decides what each step computes. There is no tensor code here."""

from collections import deque

import numpy as np
from msgspec.structs import replace

from tokenway.backends.local.arrays import Ids
from tokenway.backends.local.cache import PrefixCache, Slot, common_length, outside_images
from tokenway.backends.local.drafts import Draft, worthwhile
from tokenway.backends.local.job import Job
from tokenway.backends.local.model import Model, Span

MAX_SCORED_ROWS = 128  # prompt positions whose logits one step holds
WORTH_WAITING_FOR = 8  # tokens that prompts share in part; fewer are cheaper to compute twice

Plan = list[tuple[Job, Span]]


class Scheduler:
    """First come, first served. Each step has every generating job and its draft, and a share of the prompts."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._limits = model.limits
        self.cache = PrefixCache(model)
        self.waiting: deque[Job] = deque()
        self.running: dict[Job, Slot] = {}  # oldest first

    def plan(self) -> Plan:
        self._drop_cancelled()
        self._grow()
        self._admit()
        suspects = [job for job, slot in self.running.items() if slot.computed < job.alone_until]
        plan = []
        tokens, rows = self._limits.batch_tokens, MAX_SCORED_ROWS
        for job in suspects[:1] or self.running:
            slot = self.running[job]
            start, first_output = slot.computed, job.first_output
            if image := job.images.get(start):
                end = start + image.length if tokens else start
                tokens = max(0, tokens - image.length)
            elif start == first_output == job.length - 1:
                end = job.length
            else:
                end = min(job.text_end(start), start + tokens, first_output + rows)
                tokens -= end - start
                rows -= max(0, end - first_output)
            if end > start:
                ids, outputs = job.tokens[start:end], max(0, end - first_output)
                plan.append((job, Span(slot.index, start, ids, outputs, slot.cells[:end], image, job.lag(start))))
        self._add_drafts(plan)
        return plan

    def record(self, job: Job, span: Span, *, finished: bool) -> None:
        """After the job has taken the step's results. What it did not take of a draft is forgotten."""
        slot = self.running[job]
        slot.computed = min(span.end, len(job.tokens) - 1)
        if slot.computed < span.end:
            self.cache.take_back(slot)
        if finished:
            self.finish(job)
        elif slot.computed < span.end and not self._model.holds(slot.index, slot.computed):
            self._preempt(job)  # the draft pushed positions that are still needed out of a sliding window

    def finish(self, job: Job, *, keep_prefix: bool = True) -> None:
        self.cache.release(self.running.pop(job), keep=keep_prefix)

    def isolate(self, plan: Plan) -> None:
        """After a failed step, run each of its jobs alone, to learn which one is at fault."""
        for job, span in reversed(plan):
            job.alone_until = span.end
            self._preempt(job)

    def _add_drafts(self, plan: Plan) -> None:
        drafts, tokens = [job.draft for job, _ in plan], sum(len(span.ids) for _, span in plan)
        for index, count in worthwhile(drafts, tokens, self._model.step_costs).items():
            job, span = plan[index]
            slot, drafted = self.running[job], job.draft.tokens[:count]
            if self.cache.extend(slot, drafted):
                plan[index] = job, replace(span, ids=[*span.ids, *drafted], outputs=1 + count, cells=slot.cells)

    def _preempt(self, job: Job) -> None:
        job.draft = Draft()  # its next span may not reach its last token
        self.finish(job)
        self.waiting.appendleft(job)

    def _drop_cancelled(self) -> None:
        for job in [job for job in self.running if job.cancelled]:
            self.finish(job)
        self.waiting = deque(job for job in self.waiting if not job.cancelled)

    def _grow(self) -> None:
        """Find a cell for each new token, at the cost of the youngest jobs if need be."""
        for job, slot in list(self.running.items()):
            new = job.tokens[len(slot.tokens) : job.length]
            while new and job in self.running and not self.cache.extend(slot, new):
                self._preempt(next(reversed(self.running)))

    def _admit(self) -> None:
        deferred: list[Job] = []
        while self.waiting and len(self.running) + len(deferred) < self._limits.max_concurrency:
            job = self.waiting[0]
            length = outside_images(job.tokens, job.first_output) if self._limits.reuses_prefixes else 0
            reusable = np.array(job.tokens[:length], np.int64)
            source, shared = self.cache.find(reusable, job.cache_salt)
            worth_waiting = min(len(reusable), shared + WORTH_WAITING_FOR)
            if shared < len(reusable) and self._being_computed(reusable, job.cache_salt) >= worth_waiting:
                deferred.append(self.waiting.popleft())
                continue
            # The margin lets every running job take its next token without pushing this one out again.
            if job.length + len(self.running) > self.cache.room(source, shared):
                break
            slot = self.running[self.waiting.popleft()] = self.cache.acquire(source, shared, job.cache_salt)
            self.cache.extend(slot, job.tokens[shared : job.length])
            job.admit(shared)
        self.waiting.extendleft(reversed(deferred))

    def _being_computed(self, tokens: Ids, salt: str) -> int:
        """The longest prefix of `tokens` that a running job of this salt is about to have."""
        own = (slot for slot in self.running.values() if slot.salt == salt)
        matches = ((slot, common_length(slot.tokens, tokens)) for slot in own)
        return max((length for slot, length in matches if length > slot.computed), default=0)
