"""Small data sets for the accuracy benchmark, in the formats of the real ones."""

import json
import random
from datetime import date, datetime, timedelta

from tasks import SPLITS

FORCING, FLOWS = "camels/01031500_lump_cida_forcing_leap.txt", "camels/01031500_05_model_output.txt"


def made_up_files():
    """Small files in the publishers' formats. Each series has its row's number in one column."""
    draw = random.Random(0)
    words = sorted({"".join(draw.choices("abc", k=draw.randint(2, 6))) for _ in range(300)})

    def sentences(count):
        rows = (
            f"{a} DT B-NP\n{b} NN I-NP\n. . O\n"
            for a, b in (draw.sample(words, 2) for _ in range(count))
        )
        return "\n".join(rows) + "\n"

    def lines_of_words(count):
        return "".join(f" {' '.join(draw.sample(words, 9))} \n" for _ in range(count))

    def pieces(count):
        return [[draw.sample(range(21, 109), 3) for _ in range(3 + n)] for n in range(count)]

    hours = (f"{datetime(2016, 7, 1) + timedelta(hours=n)},{n}" for n in range(14400))
    days = [f"{date(1980, 9, 29) + timedelta(n):%Y %m %d} 12" for n in range(10965)]
    return {
        "conll2000/train.txt": sentences(200),
        "conll2000/test.txt": sentences(40),
        "cmudict/cmudict.dict": "".join(
            f"{word} {' '.join(word.upper())}\n{word}(2) AH0 {' '.join(word.upper())} # name\n"
            for word in words
        ),
        "HIV.csv": "smiles,activity\n"
        + "".join(f"{word.replace('a', 'N')}(Cl)[O+],CI\n" for word in words),
        "jsb-chorales-quarter.json": json.dumps({split: pieces(4) for split in SPLITS}),
        "ETTh1.csv": "date,HUFL,HULL,MUFL,MULL,LUFL,LULL,OT\n"
        + "".join(hour + f",{draw.random():.2f}" * 6 + "\n" for hour in hours),
        FORCING: "45.06\n318.00\n771486538\n"
        "Year Mnth Day Hr prcp(mm/day) srad(W/m2) tmax(C) tmin(C) vp(Pa)\n"
        + "".join(f"{day}\t{n}" + f"\t{n % 7}" * 4 + "\n" for n, day in enumerate(days)),
        **{f"ptb/ptb.{split}.txt": lines_of_words(150) for split in SPLITS},
        FLOWS: "YR MNTH DY HR OBS_RUN\n" + "".join(f"{day} {n}\n" for n, day in enumerate(days)),
    }  # fmt: skip


FILES = made_up_files()


def written(folder, **changes):
    for name, text in (FILES | changes).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return folder
