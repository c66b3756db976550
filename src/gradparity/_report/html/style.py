"""The styles.

A notebook's theme need not be the system's, so there is one palette for light and dark: text takes
the host's colour, and fills are translucent. Every rule lies under `.gradparity`.
"""

PAGE_STYLE = ":root{color-scheme:light dark}body{margin:24px auto;padding:0 20px;max-width:1120px}"

_MONO = "ui-monospace,SFMono-Regular,Menlo,Consolas,'DejaVu Sans Mono',monospace"
_MUTED = "color-mix(in srgb,currentColor 68%,transparent)"
_RED = "color-mix(in srgb,#f0332a 80%,currentColor)"
_PAINTS = {
    "level0": "#8885",
    "level1": "#3b8eea44",
    "level2": "#3b8eea88",
    "level3": "#3b8eea",
    "level4": "#f0a020",
    "failed": "#d92d20",
    "reference": "#3b8eea77",
    "ranks": "#e8710a",
    "phase": "#8882",
    "unit": "#8886",
    "prefetch": "#1fb5b577",
    "kind0": "#3b8eeaaa",
    "kind1": "#e8710aaa",
    "kind2": "#2fa84faa",
    "kind3": "#a463e8aa",
    "kind4": "#e85aa0aa",
    "kind5": "#c9a800aa",
    "kind-other": "#9a6b4faa",
}
_RULES = {
    "": "font:14px/1.45 system-ui,sans-serif;text-align:left;max-width:100%;min-width:0",
    "section": "margin-top:26px",
    "summary": "display:list-item;cursor:pointer;padding:2px 0",
    "table": "border-collapse:collapse;margin:4px 0;font-size:13px;table-layout:auto",
    "th": f"text-align:left;font-weight:600;color:{_MUTED};padding:3px 20px 3px 0",
    "td": "text-align:left;vertical-align:top;border-top:1px solid #8884;padding:3px 20px 3px 0",
    "text": f"fill:currentColor;font:10px {_MONO}",
    ".gp-verdict": "font-size:17px;font-weight:600;padding:10px 14px;border-radius:4px;"
    "border-left:5px solid;overflow-wrap:anywhere",
    ".gp-holds": "background:#2fa84f26;border-color:#2fa84f",
    ".gp-fails": "background:#f0332a26;border-color:#d92d20",
    ".gp-facts": "display:grid;grid-template-columns:max-content minmax(0,1fr);gap:4px 16px;"
    "margin:12px 0 8px 19px;white-space:pre-line;overflow-wrap:anywhere",
    ".gp-label": f"color:{_MUTED}",
    ".gp-cause": "font-weight:600",
    ".gp-title": "font-size:15px;font-weight:600",
    ".gp-caption": f"color:{_MUTED};font-size:13px",
    ".gp-footer": "margin-top:26px;padding-top:8px;border-top:1px solid #8884",
    ".gp-scroll": "overflow-x:auto;padding-bottom:6px",
    ".gp-legend": "display:flex;flex-wrap:wrap;gap:2px 16px;margin:8px 0;font-size:12px",
    ".gp-swatch": "display:inline-block;width:13px;height:13px;margin-right:5px;"
    "border-radius:2px;vertical-align:middle;font:11px/13px sans-serif;text-align:center",
    # The heat map.
    ".gp-line": f"display:flex;align-items:center;width:max-content;font:12px/17px {_MONO}",
    ".gp-line:not(.gp-header):hover": "background:#8882",
    ".gp-name": "width:min(var(--gp-name) + 44px,55vw);box-sizing:border-box;padding:0 10px 0 14px;"
    ""
    "overflow-wrap:anywhere",
    ".gp-member .gp-name": "padding-left:28px",
    ".gp-failing": f"color:{_RED};font-weight:600",
    ".gp-stage": "margin-right:12px;font-size:0;line-height:0;white-space:nowrap",
    # Every line holds the stage's name, unseen, and so is as wide as the header.
    ".gp-stage::before": "content:attr(data-stage);display:block;height:0;overflow:hidden;"
    "font-size:11px;line-height:16px",
    ".gp-header .gp-stage::before": "height:16px",
    ".gp-stage i": "display:inline-block;vertical-align:top;width:18px;height:15px;margin:1px;"
    "border-radius:2px;font:normal 12px/15px sans-serif;text-align:center",
    ".gp-stage .gp-step": f"font-size:9px;color:{_MUTED}",
    ".gp-absent": "box-shadow:inset 0 0 0 1px #8882",
    ".gp-failed::after": "content:'×';color:#fff;font-weight:700",
    "summary:has(.gp-line)": "display:block;padding:0",
    "summary:has(.gp-line)::-webkit-details-marker": "display:none",
    "summary .gp-name::before": "content:'▸';display:inline-block;width:14px;margin-left:-14px",
    "[open]>summary .gp-name::before": "content:'▾'",
    # The charts.
    ".gp-chart": "display:block;width:640px;max-width:100%;height:auto",
    ".gp-rule": "stroke:#8884",
    "polyline.gp-reference": f"fill:none;stroke:{_PAINTS['reference']};stroke-width:6",
    "polyline.gp-ranks": f"fill:none;stroke:{_PAINTS['ranks']};stroke-width:1.5",
    ".gp-tracks": "width:max-content;min-width:100%",
    ".gp-rank": "position:sticky;left:0;width:max-content;margin-top:6px;font-size:12px",
    ".gp-track": "display:block;max-width:none",
    "path.gp-wait": "fill:none;stroke:currentColor;opacity:.6",
    ".gp-swatch.gp-wait": "height:1px;background:currentColor",
}

STYLE = "".join(
    [
        *(f".gradparity .gp-{name}{{background:{c};fill:{c}}}" for name, c in _PAINTS.items()),
        *(f".gradparity {selector}{{{rule}}}" for selector, rule in _RULES.items()),
    ]
)
