"""SQL that reads the text `word` as a number, with a decimal point or comma and maybe a unit."""

from securesplit.core.tables.cell_store import literal

WAYS = ("point", "comma")
# In a unit's place: times of day and durations, read as seconds; and true and false as 1 and 0.
TIME, FLAG = "h:m:s", "0/1"
TRUE, FALSE = ("true", "t", "yes", "y", "1"), ("false", "f", "no", "n", "0")

# What programs write, such as -1.5e3, needs no more than this, which is three times as quick.
BARE_SQL = "CASE WHEN NOT contains(cell::VARCHAR, '_') THEN try_cast(cell::VARCHAR AS DOUBLE) END"

# The typographic minus and the full-width signs and digits, then their plain forms.
_WIDE = "\u2212" + "".join(map(chr, range(0xFF0B, 0xFF1A)))
PLAIN_WORD = f"translate(word, '{_WIDE}', '-+,-./0123456789')"

# Classes of letters are slow to compile, so these patterns name what is not a letter.
_UNIT = r"[^\x00-#%-@\[-`{-~\pZ\x{2212}][^\d()+,:-]*"
# A sign, a unit before, the amount, and a unit after.
_WITH_UNIT = rf"^([-+(]?)({_UNIT})??\pZ?([-+(]?\d(?:[\d.,''\pZ]*\d)?[-)]?)\pZ?({_UNIT})?(\)?)$"
# Singular, in lower case, and without a last full stop; "" if there is none.
UNIT_SQL = rf"""CASE WHEN length(word) < 40 AND regexp_matches(word, '{_WITH_UNIT}') THEN
    regexp_replace(lower(trim(regexp_replace(word, '{_WITH_UNIT}', '\2\4'), ' {chr(0xA0)}')),
        '([a-z][a-z])s\.?$|\.$', '\1') ELSE '' END"""
_CURRENCIES = (
    "aed ars aud bdt bgn brl cad chf clp cny cop czk dkk egp eur gbp hkd huf idr ils inr jpy kes "
    "krw mxn myr ngn nok nzd pen php pkr pln rmb ron rub sar sek sgd thb try twd uah usd vnd zar "
    "fr kr rp rs rm zł kč"
)
_CURRENCY = rf"(?i:{_CURRENCIES.replace(' ', '|')})\.?|[A-Z]{{0,3}}\p{{Sc}}[A-Z]?"
# Any other text before digits, and a capital straight after them, make a code: KX 99445, 12A.
IS_MONEY = rf"regexp_matches(word, '^[-+(]?({_CURRENCY})\pZ?[-+(]?\d|\d\pZ?({_CURRENCY})\)?$')"
IS_AMOUNT = rf"({IS_MONEY} OR regexp_matches(word, '^[-+(]?[\d.,]+([^A-Z\d.,]|[A-Z]B$)'))"

TIME_SQL = r"""coalesce(
    epoch(try_strptime(word, ['%I:%M %p', '%I:%M:%S %p', '%I:%M%p'])::TIME),
    CASE WHEN regexp_matches(word, '\d:\d\d|\d [a-z]') THEN epoch(try_cast(
        regexp_replace(replace(word, ' +', ' '), '(:\d\d(\.\d+)?)[-+][\d:]+$|,', '\1')
        AS INTERVAL)) END)"""


def number_sql(way: str, unit: str = "") -> str:
    """NULL for what is no number. A cell may lack the unit, but not have another."""
    plain = _plain_sql(*((".", ",") if way == "point" else (",", ".")))
    if unit == TIME:
        return f"coalesce({plain}, {TIME_SQL})"
    if unit == FLAG:
        flag = f"CASE WHEN lower(word) IN {TRUE} THEN 1 WHEN lower(word) IN {FALSE} THEN 0 END"
        return f"coalesce({plain}, {flag})"
    if not unit:
        return plain
    bare = rf"regexp_replace(word, '{_WITH_UNIT}', '\1\3\5')"
    amount = f"if({UNIT_SQL} = {literal(unit)}, {bare}, word)"
    return f"list_transform([{amount}], lambda text: {plain.replace('word', 'text')})[1]"


def _plain_sql(mark: str, thousands: str) -> str:
    group = f"[{thousands} ''\u2019\u00a0\u202f]"
    digits = rf"(\d+|[1-9]\d{{0,2}}({group}\d{{3}})+|[1-9]\d?(,\d\d)+{group}\d{{3}})"
    amount = rf"({digits}([{mark}]\d*)?|[{mark}]\d+)([eE][-+]?\d+)?"
    bare = rf"regexp_replace({PLAIN_WORD}, '\pZ?[\p{{Sc}}%]\pZ?', '')"
    plain = f"NOT contains(word, '_') AND NOT contains(word, '{thousands}')"
    return rf"""coalesce(
        CASE WHEN {plain} THEN try_cast(replace(word, '{mark}', '.') AS DOUBLE) END,
        CASE WHEN regexp_full_match({bare}, '[-+]?{amount}|{amount}-|\({amount}\)') THEN
            try_cast(replace(regexp_replace({bare}, '{group}|^[-(]|[-)]$', '', 'g'), '{mark}', '.')
                AS DOUBLE) * if(regexp_matches({bare}, '^[-(]|-$'), -1, 1) END)"""
