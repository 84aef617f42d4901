"""The embedded engines, and the scheduler, sampler and grammar that they share."""
