"""SQL expressions over the facts about samples. DuckDB evaluates them, with no access to files or the network."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

import duckdb
import msgspec
import numpy as np
import pyarrow as pa

from datastream.errors import ConfigError
from datastream.sample.ids import Numbers
from datastream.select.columns import SampleTable
from datastream.store.subset import Subset

_SETTINGS: dict[str, Any] = {
    "threads": 1,  # so that random() follows from the seed
    "temp_directory": "",
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_enable_replacements": False,
}
_NUMBER_TYPES = re.compile(r"U?(TINY|SMALL|BIG|HUGE)?INT(EGER)?|FLOAT|DOUBLE|DECIMAL\(.*\)")


def evaluate(option: str, text: str, samples: Subset, group: Numbers, seed: int, *, number: bool) -> pa.Array:
    """Return an expression's value for each sample: a boolean or, with `number`, a float. It may be null."""
    if not isinstance(text, str):
        raise ConfigError(f"{option} is {text!r:.80}, but it must be SQL, such as 'length < 1000'.")
    with duckdb.connect(config=_SETTINGS) as engine:
        for setting in ("enable_progress_bar = false", "enable_external_access = false", "lock_configuration = true"):
            engine.execute(f"SET {setting}").fetchall()
        engine.execute("SELECT setseed(?)", [seed % 2**31 / 2**31]).fetchall()
        columns = SampleTable(engine, samples, group)
        try:
            return _evaluated(engine, text, columns, number)
        except (duckdb.Error, _BadExpressionError) as error:
            cause = re.split(r"\n(?:\n|\s*Candidate|\s*LINE)", str(error))[0].removeprefix("Binder Error: ")
            raise ConfigError(
                f"{option} is {text!r:.200}, which fails: {cause.strip().rstrip('.!'):.400}. "
                f"The columns are {', '.join(columns.names())}. Text goes in single quotes."
            ) from None


class _BadExpressionError(Exception):
    pass


def _evaluated(engine: Any, text: str, columns: SampleTable, number: bool) -> pa.Array:
    expression = _parsed_expression(engine, text)
    for reference in _nodes(expression, "COLUMN_REF"):
        reference["column_names"] = columns.resolve(reference["column_names"])
    query = _parsed(engine, "SELECT place, NULL FROM samples")
    query["statements"][0]["node"]["select_list"][1] = expression | {"alias": "the value"}
    sql = engine.execute("SELECT json_deserialize_sql(?)", [_json(query)]).fetchall()[0][0]
    parts: Iterable[pa.Table] = columns.parts()
    if any(_nodes(expression, "WINDOW", "SUBQUERY")):  # these look at other rows, so they need all at once
        parts = [pa.concat_tables(map(_without_dictionaries, parts))]
    table = pa.concat_tables([_result(engine, sql, part, number) for part in parts])
    places = table.column(0).to_numpy()
    order = np.argsort(places, kind="stable")  # a window function may reorder the rows
    if not np.array_equal(places[order], np.arange(len(columns))):
        raise _BadExpressionError("it must give one value for each sample")
    return table.column(1).combine_chunks().take(order)


def _without_dictionaries(table: pa.Table) -> pa.Table:
    return table.cast(pa.schema([field.with_type(_plain_type(field.type)) for field in table.schema]))


def _plain_type(kind: pa.DataType) -> pa.DataType:
    return kind.value_type if pa.types.is_dictionary(kind) else kind


def _result(engine: Any, sql: str, samples: pa.Table, number: bool) -> pa.Table:
    engine.register("samples", samples)
    result = engine.sql(sql)
    kind = str(result.types[1])
    if kind != "BOOLEAN" and not (number and _NUMBER_TYPES.fullmatch(kind)):
        raise _BadExpressionError(f"it gives {kind}, and not {'a number' if number else 'true or false'}")
    return pa.table(result.project(f'place, CAST("the value" AS {"DOUBLE" if number else "BOOLEAN"})'))


def _parsed(engine: Any, sql: str) -> Any:
    try:
        tree = msgspec.json.decode(engine.execute("SELECT json_serialize_sql(?)", [sql]).fetchall()[0][0])
    except (msgspec.DecodeError, RecursionError, UnicodeError, RuntimeError) as error:
        raise _BadExpressionError(error) from None
    if tree["error"]:
        raise _BadExpressionError(tree["error_message"])
    return tree


def _parsed_expression(engine: Any, text: str) -> dict[str, Any]:
    """The text is only ever parsed on its own, so it cannot become anything but one expression."""
    statements, (bare,) = (_parsed(engine, f"SELECT {part}")["statements"] for part in (text, "1"))
    node, rest = statements[0]["node"], {"select_list": None}
    items = node.get("select_list", ())
    if len(statements) != 1 or len(items) != 1 or items[0]["alias"] or node | rest != bare["node"] | rest:
        raise _BadExpressionError("it must be a single expression")
    return dict(items[0])


def _nodes(tree: Any, *kinds: str) -> Iterator[dict[str, Any]]:
    waiting = [tree]
    while waiting:
        node = waiting.pop()
        if isinstance(node, dict) and node.get("class") in kinds:
            yield node
        elif isinstance(node, dict | list):
            waiting.extend(node.values() if isinstance(node, dict) else node)


def _json(value: Any) -> str:
    return msgspec.json.encode(value).decode()
