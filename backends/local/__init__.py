"""Engines that run in this process, and the scheduler, sampler and grammar that they share."""
