"""Readers of graph and matrix files through networkx and scipy. They reject what those libraries would drop."""

import io
import re
from collections.abc import Iterator
from dataclasses import replace
from importlib import import_module
from typing import Any
from xml.etree import ElementTree

from influence.io.cells import RowBatch
from influence.io.columns import ColumnResolver
from influence.io.files import InputFile, read_all_lines
from influence.io.graphs import read_graph_batches

GEXF_NAMESPACE = "{http://gexf.net/1.3}"


def read_matrix_file(file: InputFile, resolver: ColumnResolver) -> Iterator[RowBatch]:
    """Read a Matrix Market file, a sparse .npz file, or the only square matrix of a MATLAB file."""
    scipy_io = import_module("scipy.io")
    sparse = import_module("scipy.sparse")
    name = str(file.path)
    content = io.BytesIO(file.content.read())
    if file.suffix == ".mtx":
        is_symmetric = content.getvalue().partition(b"\n")[0].lower().split()[-1:] == [b"symmetric"]
        matrix = sparse.coo_array(scipy_io.mmread(content))
        return read_graph_batches(matrix, name, resolver, first_id=1, undirected=is_symmetric)
    if file.suffix == ".npz":
        return read_graph_batches(sparse.load_npz(content), name, resolver)
    variables = scipy_io.loadmat(content).values()
    square = [value for value in variables if getattr(value, "ndim", 0) == 2 and value.shape[0] == value.shape[1] > 1]
    if len(square) != 1:
        raise ValueError(f"it holds {len(square)} square matrices, not one")
    return read_graph_batches(sparse.coo_array(square[0]), name, resolver)


def read_graph_file(file: InputFile, resolver: ColumnResolver, encoding: str | None) -> Iterator[RowBatch]:
    """Read GEXF, GraphML, GML, Pajek, an adjacency list, or else an edge list with a dict of attributes a line."""
    networkx = import_module("networkx")
    name = str(file.path)
    if file.suffix == ".gexf":
        return (replace(batch, inclusive_end=True) for batch in read_graph_batches(_read_gexf(file), name, resolver))
    if file.suffix == ".graphml":
        graph = networkx.read_graphml(file.content)
        if all(node == f"n{index}" for index, node in enumerate(graph)):  # igraph numbers the nodes like this.
            graph = _relabel_nodes(graph, "name")
        return read_graph_batches(graph, name, resolver)
    text = read_all_lines(file.decode(encoding), name)
    if file.suffix == ".gml":
        graph = _parse_gml(text)
    elif file.suffix == ".net":
        graph = _parse_pajek(text)
    else:  # networkx would cut a line at any #, even inside an id.
        lines = [re.sub(r"\s#(\s.*|$)", "", line) for line in text.split("\n") if line.strip()[:1] not in ("", "#")]
        parse_lines = networkx.parse_adjlist if file.suffix == ".adjlist" else networkx.parse_edgelist
        if file.suffix != ".adjlist" and any(len(line.split()) < 2 for line in lines):
            raise ValueError("a line has only one id")
        graph = parse_lines(lines, comments="\0", create_using=networkx.MultiDiGraph)
    return read_graph_batches(graph, name, resolver)


def _relabel_nodes(graph: Any, *attributes: str) -> Any:
    """Return `graph` with its nodes named by the first of `attributes` that they have, if any."""
    for attribute in attributes:
        labels = dict(graph.nodes(data=attribute))
        if any(label is not None for label in labels.values()):
            if len(set(labels.values()) - {None}) < len(graph):
                raise ValueError(f"each node needs a {attribute} of its own")
            return import_module("networkx").relabel_nodes(graph, labels)
    return graph


def _parse_gml(text: str) -> Any:
    def rewrite_token(match: re.Match[str]) -> str:
        return match["kept"] or (f"{match[0]}.0" if match["mantissa"] else match[0].replace("-", "_"))

    # networkx reads an exponent only after a decimal point, no hyphen in a key, and parallel edges only if declared.
    tokens = r'(?P<kept>"[^"]*"|#.*)|(?<=\s)(?P<mantissa>[-+]?\d+)(?=[eE][-+]?\d)|(?<![\w.])[A-Za-z][\w-]*'
    text = re.sub(r"(?m)(^|\s)graph\s*\[", r"\g<0> multigraph 1 ", re.sub(tokens, rewrite_token, text), count=1)
    graph = import_module("networkx").parse_gml(text, label=None)
    for *_, edge in graph.edges(data=True):
        if "value" in edge and "weight" not in edge:  # Gephi's name for the weight
            edge["weight"] = edge.pop("value")
    return _relabel_nodes(graph, "label", "name")


def _parse_pajek(text: str) -> Any:
    sections = re.findall(r"(?m)^\s*\*(?!network|vertices)(\w+)", text.lower())
    if sections not in (["arcs"], ["edges"]):  # networkx takes a further section for more rows of the first.
        raise ValueError("a Pajek file needs exactly one section of *Arcs or *Edges")
    if interval := re.search(r"(?m)\[[-\d*, ]+\]\s*$", text):
        raise ValueError(f"it has the time interval {interval[0].strip()}, which needs a table with time and end")
    graph = import_module("networkx").parse_pajek(text)
    if re.findall(r"(?i)\*vertices\s+(\d+)", text) != [str(len(graph))]:
        raise ValueError("each vertex needs a label of its own")
    return graph


def _read_gexf(file: InputFile) -> Any:
    """Return a networkx graph whose edges have their `time` and `end` as text, for `TimeEncoding` to parse."""
    root = ElementTree.parse(file.content).getroot()
    for element in root.iter():  # networkx knows only some spellings of the namespace.
        element.tag = GEXF_NAMESPACE + element.tag.rpartition("}")[2]
    for element in root.iterfind("{*}graph"):
        element.set("timeformat", "date")  # the only format whose values networkx leaves as text
    for element in root.iterfind(".//{*}edge"):
        unsupported = element.attrib.keys() & {"timestamp", "timestamps", "intervals", "startopen", "endopen"}
        if unsupported:
            raise ValueError(f"an edge has the attribute {min(unsupported)}, where it needs one start and end")
    graph = import_module("networkx").read_gexf(io.BytesIO(ElementTree.tostring(root)), version="1.3")
    for *_, edge in graph.edges(data=True):
        if "spells" in edge or "slices" in edge:
            raise ValueError("an edge has spells, where it needs one start and end")
        if "start" in edge:
            edge.setdefault("time", edge["start"])
    return graph
