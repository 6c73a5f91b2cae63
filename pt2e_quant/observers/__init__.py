"""Observers gather statistics of the tensors that pass through them, and choose scales from those."""

from pt2e_quant.observers.base import Observer
from pt2e_quant.observers.histogram import HistogramObserver, PercentileObserver
from pt2e_quant.observers.min_max import MinMaxObserver, PerChannelMinMaxObserver

__all__ = ["HistogramObserver", "MinMaxObserver", "Observer", "PerChannelMinMaxObserver", "PercentileObserver"]
