"""The output parser on plain text, with its events as pairs, and a whole model's way of reading tokens."""

from tokenway.backends import Step
from tokenway.gateway.events import Call, Content, Reasoning, fold, text_of
from tokenway.gateway.text.formats.families import CALL_FORMATS
from tokenway.gateway.text.formats.model_format import ModelFormat
from tokenway.gateway.text.formats.output import OutputParser, OutputSyntax
from tokenway.gateway.text.formats.syntax import ReasoningFormat
from tokenway.gateway.text.loading.model_files import ModelFiles
from tokenway.gateway.text.reader import AnswerReader
from tokenway.gateway.text.tokens.control_tokens import ControlTokens


class ReasoningSplitter(OutputParser):
    def __init__(self, opened):
        super().__init__(OutputSyntax(ReasoningFormat(), [], ControlTokens({})), None, str, opened=opened)

    def feed(self, text, last=False):
        events = super().feed(text, last=last)
        return text_of(events, Reasoning), text_of(events, Content)

    def flush(self):
        return self.feed("", last=True)


class CallParser(OutputParser):
    def __init__(self, family, toolset, may_think=False):
        format = CALL_FORMATS[family]
        syntax = OutputSyntax(ReasoningFormat(), format.readable, ControlTokens({}))
        super().__init__(syntax, toolset, lambda name: format.new_id(name, 0), may_think=may_think)

    def feed(self, text, last=False, is_cut=False):
        events = super().feed(text, last=last, is_cut=is_cut)
        return text_of(events, Content), [event.call for event in events if isinstance(event, Call)]

    def flush(self):
        return self.feed("", last=True)


class Speaker:
    def __init__(self, source, template=None, **options):
        files = ModelFiles(str(source))
        self.tokenizer = files.tokenizer
        self.format = ModelFormat(files.tokenizer, files.templates(template and str(template)), **options)

    def read(self, ids, toolset=None, prompt="", stops=None):
        """The choice that a client would get if the model wrote `ids` after `prompt`."""
        parser = self.format.parser(toolset, may_think=True, opened=self.format.reasoning.opened_by(prompt))
        reader = AnswerReader(0, self.tokenizer.bytes_of, self.format.end_ids, stops, parser)
        return fold(reader.read(Step(ids, finish="stop")))
