"""The output parser with one of its two duties, and its events as pairs."""

from tokenway.gateway.events import Call, Content, Reasoning, text_of
from tokenway.gateway.text.formats.output import OutputParser, ReasoningFormat
from tokenway.gateway.text.formats.tool_calls import CallReader


class ReasoningSplitter(OutputParser):
    def __init__(self, opened):
        super().__init__(ReasoningFormat(), None, opened=opened)

    def feed(self, text, last=False):
        events = super().feed(text, last=last)
        return text_of(events, Reasoning), text_of(events, Content)

    def flush(self):
        return self.feed("", last=True)


class CallParser(OutputParser):
    def __init__(self, format, toolset):
        super().__init__(None, CallReader(format, toolset))

    def feed(self, text, last=False):
        events = super().feed(text, last=last)
        return text_of(events, Content), [event.call for event in events if isinstance(event, Call)]

    def flush(self):
        return self.feed("", last=True)
