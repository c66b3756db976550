"""Builds HTML in such a way that text is escaped unless this module made it."""

from html import escape


class Html(str):
    """Markup that is safe as it stands."""


def join(*parts: object) -> Html:
    return Html("".join(part if isinstance(part, Html) else escape(str(part)) for part in parts))


def tag(name: str, classes: str = "", /, *content: object, **attributes: object) -> Html:
    """`classes` get a prefix, so that a host page's rules miss them. `None` is no attribute."""
    attributes["class"] = " ".join(f"gp-{word}" for word in classes.split()) or None
    written = "".join(
        f' {key.replace("_", "-")}="{escape(_shortened(value))}"'
        for key, value in attributes.items()
        if value is not None
    )
    return Html(f"<{name}{written}>{join(*content)}</{name}>")


def section(title: str, caption: str, *content: Html) -> Html:
    return tag("section", "", tag("div", "title", title), tag("div", "caption", caption), *content)


def fold(summary: object, *content: Html, is_open: bool = False) -> Html:
    return tag("details", "", tag("summary", "", summary), *content, open="" if is_open else None)


def legend(*entries: tuple[str, str]) -> Html:
    """Each entry is the classes of a swatch, and its meaning."""
    keys = (tag("span", "", tag("i", f"swatch {classes}"), text) for classes, text in entries)
    return tag("div", "legend", *keys)


def table(header: list[str], rows: list[list[str]]) -> Html:
    head = tag("tr", "", *(tag("th", "", text) for text in header))
    body = (tag("tr", "", *(tag("td", "", text) for text in row)) for row in rows)
    return tag("div", "scroll", tag("table", "", head, *body))


def _shortened(value: object) -> str:
    return f"{value:.1f}" if isinstance(value, float) else str(value)
