"""Running a chat template in Jinja's sandbox, as transformers does, and reading what its source reveals."""

import datetime
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from datastream.convert.chat.tokenizer import ESCAPE, MARK, SPELLED_ESCAPE
from datastream.errors import ConfigError, ConvertError
from datastream.sample.lazy import cached_property
from datastream.sample.origin import NO_TEMPLATE as NO_TEMPLATE

TAG = re.compile(r"<[^<>\s]{1,40}>|\[/?[A-Z_]{1,40}\]")
_MAX_PASSES = 1_000_000
_PASSES = "counted passes"  # with a space, so that no template can name it

Tools = list[dict[str, Any]] | None


class _GenerationTags(Extension):
    """Renders the body of transformers' `{% generation %}` tag, which plain Jinja cannot parse."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


class _MarkLoops(NodeTransformer):
    """Prints a mark before each pass of an outermost loop, and after the last."""

    def visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> Any:
        if isinstance(node, nodes.For):
            node.body.insert(0, nodes.Output([nodes.TemplateData(MARK)]))
            return [node, nodes.Output([nodes.TemplateData(MARK)])]
        # The text of a macro or a block is a value, which the template may go on to measure or trim.
        return self.generic_visit(node) if isinstance(node, nodes.Template | nodes.If | nodes.Scope) else node


class _CountPasses(NodeTransformer):
    """Makes each pass of a loop, and each call of a macro, count against a limit."""

    def visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> Any:
        self.generic_visit(node)
        if isinstance(node, nodes.For):
            node.iter = nodes.Filter(node.iter, _PASSES, [], [], None, None)
        if isinstance(node, nodes.Macro | nodes.Block) or (isinstance(node, nodes.For) and node.recursive):
            once = nodes.Filter(nodes.Const("1"), _PASSES, [], [], None, None)
            node.body.insert(0, nodes.ExprStmt(nodes.Filter(once, "list", [], [], None, None)))
        return node


class _EndlessError(Exception):
    pass


@jinja2.pass_context
def _counted(context: Context, items: Iterable[Any]) -> Iterator[Any]:
    passes_left = context.parent[_PASSES]
    for item in items:
        if next(passes_left, None) is None:
            raise _EndlessError
        yield item


class _Sandbox(ImmutableSandboxedEnvironment):
    """Jinja's verdict on an attribute depends on the owner's type alone, and takes longer than the rest of a loop."""

    @cached_property
    def _verdicts(self) -> dict[tuple[type, str], bool]:
        return {}

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        verdict = self._verdicts.get(key := (type(obj), attr))
        if verdict is None:
            verdict = self._verdicts[key] = super().is_safe_attribute(obj, attr, value)
        return verdict


class _Namespace(Namespace):
    """Holds no name such as `__html__`, which Python or a filter would call from outside the sandbox."""

    def __init__(self, /, *args: Any, **values: Any) -> None:
        Namespace.__init__(self)
        for name, value in dict(*args, **values).items():
            self[name] = value

    def __setitem__(self, name: Any, value: Any) -> None:
        if isinstance(name, str) and name.startswith("_"):
            raise SecurityError(f"the name {name!r} in a namespace is unsafe")
        Namespace.__setitem__(self, name, value)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


class _Dict:
    """Stands for `dict`, since the class itself would lead to others."""

    def __call__(self, /, *args: Any, **values: Any) -> dict[Any, Any]:
        return dict(*args, **values)

    def fromkeys(self, *args: Any) -> dict[Any, Any]:
        return dict.fromkeys(*args)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def reads_variable(source: str, name: str) -> bool:
    """Tell whether a value given under this name can make a difference to a template."""
    is_own = name in ("messages", "tools", "add_generation_prompt")
    return not is_own and re.search(rf"(?<!\w){re.escape(name)}(?!\w)", source) is not None


class Template:
    """A chat template. `variables` are the tokenizer's special tokens, and options such as `enable_thinking`."""

    def __init__(self, source: str, variables: Mapping[str, Any], date: datetime.date) -> None:
        self.source = source
        self._environment = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTags, loopcontrols])
        self._environment.filters.update({"tojson": _to_json, _PASSES: _counted})
        self._environment.globals.update(
            raise_exception=_raise_exception,
            strftime_now=lambda format: date.strftime(format),
            namespace=_Namespace,
            dict=_Dict(),
        )
        try:
            self._compiled = self._compile(self._environment.parse(source))
        except jinja2.TemplateSyntaxError as error:
            raise ConfigError(f"line {error.lineno} of the chat template is not valid Jinja: {error}") from None
        self._variables = {**self._environment.globals, "documents": None, **variables}

    def render(self, messages: list[dict[str, Any]], tools: Tools = None, generation_prompt: bool = False) -> str:
        return self._run(self._compiled, messages=messages, tools=tools, add_generation_prompt=generation_prompt)

    def render_with_loops_marked(self, messages: list[dict[str, Any]]) -> str:
        return self._run(self._marked, messages=messages, tools=None, add_generation_prompt=False)

    @cached_property
    def _marked(self) -> jinja2.Template:
        return self._compile(_MarkLoops().visit(self._environment.parse(self.source)))

    def _compile(self, tree: nodes.Template) -> jinja2.Template:
        tree = _CountPasses().visit(tree)
        return self._environment.from_string(tree.set_environment(self._environment))

    def _run(self, template: jinja2.Template, **inputs: Any) -> str:
        limit = _MAX_PASSES + 10 * len(inputs["messages"]) ** 2  # real templates loop over the messages inside a loop
        inputs[_PASSES] = iter(range(limit))
        # `Template.render` spends longer on copying the globals than a short chat takes to print.
        context = Context(self._environment, self._variables | inputs, None, template.blocks)
        try:
            text = "".join(template.root_render_func(context))
        except _EndlessError:
            raise ConfigError(f"the chat template loops more than {limit:,} times, which is the limit.") from None
        except Exception as error:  # a template is a program, and can fail in any way
            raise ConvertError(f"the chat template refuses the conversation: {error}") from None
        return text.replace(SPELLED_ESCAPE, ESCAPE)

    @cached_property
    def tags(self) -> set[str]:
        return set(TAG.findall(self.source))

    def sought_texts(self) -> set[str]:
        """Return the constants that the template looks for, as in `'</think>' in content` or `content.split(end)`."""
        tree = self._environment.parse(self.source)
        named = {
            node.target.name: node.node
            for node in tree.find_all(nodes.Assign)
            if isinstance(node.target, nodes.Name) and isinstance(node.node, nodes.Const)
        }
        sought = [node.expr for node in tree.find_all(nodes.Compare) if node.ops[0].op in ("in", "notin")]
        sought += [n.args[0] for n in tree.find_all(nodes.Call) if n.args and isinstance(n.node, nodes.Getattr)]
        constants = (named.get(node.name) if isinstance(node, nodes.Name) else node for node in sought)
        return {node.value.strip() for node in constants if isinstance(node, nodes.Const) and type(node.value) is str}
