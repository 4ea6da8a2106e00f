"""A parser of the HTML pages that the product writes."""

from html.parser import HTMLParser


class HtmlPage(HTMLParser):
    """The tag names, image sources by alt text, link targets and whitespace-normalized text of an HTML file."""

    def __init__(self, path):
        super().__init__()
        self.tags = set()
        self.images = {}
        self.links = []
        self.text_fragments = []
        self.feed(path.read_text("utf-8"))
        self.text = " ".join(" ".join(self.text_fragments).split())

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.links += [value for name, value in attrs if name in ("src", "href")]
        if tag == "img":
            self.images[dict(attrs)["alt"]] = dict(attrs)["src"]

    def handle_data(self, data):
        self.text_fragments.append(data)
