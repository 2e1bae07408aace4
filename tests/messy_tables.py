"""Seeded claims tables with every kind of column, for tests and benchmarks."""

import numpy as np
import pandas as pd

REGIONS = ["North", "South", "East", "West", "Île-de-France", "Zürich"]
CHANNELS = ["web", "phone", "broker"]
WORDS = ["rear", "door", "hail", "glass", "theft", "late", "night", "witness", "parked", "water"]


def claims(rows=2000, seed=0, *, columns=14, positives=0.08):
    """Return a frame of clean values. The label ``fraud`` depends on columns of every kind.

    Past the first 14, columns are further measurements and categories, of which some matter.
    """
    rng = np.random.default_rng(seed)
    region, channel = rng.integers(6, size=rows), rng.integers(3, size=rows)
    age, prior = rng.integers(18, 85, rows), rng.poisson(0.7, rows)
    amount, premium = rng.lognormal(8.5, 1, rows).round(2), rng.lognormal(7, 0.4, rows).round(2)
    income, no_income = rng.normal(52_000, 15_000, rows).round(), rng.random(rows) < 0.1
    filed, held = rng.integers(0, 1000, rows), rng.integers(5, 2000, rows)
    police = rng.random(rows) < 0.4
    weights = rng.uniform(0.5, 1.5, 7)
    risk = weights @ [
        np.log(amount) - 8.5,
        0.8 * prior,
        rng.normal(0, 0.8, 6)[region],
        1.5 * no_income,
        -held / 800,
        1.5 * ((channel == 0) & (age < 35)),
        -1.0 * police,
    ]
    start = pd.Timestamp("2021-01-01")
    frame = {
        "claim_id": [f"CL-{number:06}" for number in range(rows)],
        "customer_id": [f"C{number:05}" for number in rng.integers(rows // 2, size=rows)],
        "filed": start + pd.to_timedelta(filed, "D"),
        "policy_start": start + pd.to_timedelta(filed - held, "D"),
        "age": age,
        "prior_claims": prior,
        "amount": amount,
        "premium": premium,
        "income": np.where(no_income, np.nan, income),
        "region": np.array(REGIONS)[region],
        "channel": np.where(rng.random(rows) < 0.05, None, np.array(CHANNELS, object)[channel]),
        "police_report": np.where(police, "yes", "no"),
        "notes": [" ".join(words) for words in rng.choice(WORDS, (rows, 6))],
    }
    for number in range(columns - len(frame) - 1):
        weight = rng.normal(0, 0.5) * (rng.random() < 0.3)
        if number % 4:
            values = rng.normal(size=rows)
            risk += weight * values
            frame[f"x{number}"] = np.where(rng.random(rows) < 0.02, np.nan, values.round(4))
        else:
            codes = rng.integers(8, size=rows)
            risk += weight * rng.normal(size=8)[codes]
            frame[f"x{number}"] = np.array(list("ABCDEFGH"))[codes]
    risk += rng.logistic(0, 0.5, rows)
    frame["fraud"] = np.where(risk > np.quantile(risk, 1 - positives), "yes", "no")
    return pd.DataFrame(frame)


def as_saved(frame, *, dates="%Y-%m-%d"):
    """Spell dates and amounts as people do: ``$41,588.87`` beside ``1.200,50 €``."""
    swapped = str.maketrans(",.", ".,")
    return frame.assign(
        filed=frame["filed"].dt.strftime(dates),
        policy_start=frame["policy_start"].dt.strftime(dates),
        amount=[f"${value:,.2f}" for value in frame["amount"]],
        premium=[f"{value:,.2f} €".translate(swapped) for value in frame["premium"]],
    )
