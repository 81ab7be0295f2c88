"""Invented names, put together from the sounds of a few made-up languages."""

import random
import re

from fictional_knowledge.text import is_well_known

# Openings, vowels, joins between syllables, and endings. Several styles keep the names of different
# facts from sharing many tokens: otherwise training on one fact would raise the targets of all.
_STYLES = (
    "B Br D Dr F G Gr H K Sk St T Th V / a e i o u y / ld lm nd rb rg rn sk st v"
    " / ald eim en ik orn und ur ath olt ing ede ulf arn itz",
    "C F L M N P R S T V Z Gi / a e i o ia / l ll m nt r rr sc v z nz"
    " / a ano ella eo ino io ora esi etti aro ucci one ega ese",
    "Ch H K M N R S Sh T W Y / a e i o u / b d g k m n r sh z"
    " / ai aka emi ito omu una ori eku awa oji ase uki oda ien",
    "Bl Dv J Kr L M Pr R Sl Vl Z Zd / a e i o u / br dn l mir sl tr v zh"
    " / ak ec enko ica in ov ysh avy usz ek olny ava ich esk",
    "Br C Cl Gw Ll M P Rh T Tr W / a ae e o y / dd lw nn rr th v nc"
    " / ach ick ock yn yth ow eth an agh ell ys ey ogan aith",
    "Az B Dh F H J Kh N Q S T Z / a i u ou / b f hr l m rz s z"
    " / ad ah eem if ir oun ush ar iq ood esh aan iya um",
    "B D Kw L Mb N Ng S T W Z / a e i o u / l mb nd ng ny s t w"
    " / ala ebe ele isi ola ulu ayo ima ongo eke oro atu ewa ondi",
    "Ch Hu It M P Qu T Tl X Y / a e i o / c ch lp n p t x y"
    " / al atl ec il oc ua ani ot epe ay umi ix alco uay",
)
_RUDE = re.compile(
    "anal|anus|cock|coon|cum|cunt|dick|fag|fu[ck]|kike|nazi|n[ei]g|porn|rap[ei]|sex|shit|slut|tit"
)


class Names:
    """Hands out names, and never the same word twice."""

    def __init__(self, rng: random.Random) -> None:
        self._rng = rng
        self._stems: set[str] = set()
        self._words: set[str] = set()
        self._decks: dict[tuple[str, ...], list[str]] = {}

    def invent(self, words: int = 1) -> str:
        """Return a name of so many words, all in one style."""
        style = self._deal(_STYLES)
        return " ".join(self._word(style) for _ in range(words))

    def _deal(self, options: tuple[str, ...]) -> str:
        """Return each option once before any comes again."""
        if not self._decks.get(options):
            self._decks[options] = self._rng.sample(options, len(options))
        return self._decks[options].pop()

    def _word(self, style: str) -> str:
        openings, vowels, joins, endings = (tuple(part.split()) for part in style.split("/"))
        tries = 0
        while True:
            syllables = 1 + tries // 6  # names grow as the short ones are used up
            tries += 1
            middle = "".join(self._rng.choice(vowels) + self._deal(joins) for _ in range(syllables))
            word = self._deal(openings) + middle + self._deal(endings)
            stems = {word[:length] for length in range(6, len(word) + 1)}
            # No name begins another, so a search for one cannot find the other.
            taken = word in self._stems or not stems.isdisjoint(self._words)
            if stems and not taken and not _RUDE.search(word.lower()) and not is_well_known(word):
                self._stems |= stems
                self._words.add(word)
                return word
