"""A verification that streams the templates decides exactly as one that loads them."""

from contextlib import closing

import pytest
from support import PERSON_NAMES, execute_sql, get_non_mated_path, get_sample_path

from facecli import FacecliError, Observer, Recognizer
from facecli.gallery import streaming_search
from facecli.gallery.snapshot import GalleryProvider
from facecli.gallery.streaming_search import StreamingSearch
from facecli.gallery.templates import TemplateStore
from facecli.pipeline.session import Session


@pytest.fixture(autouse=True)
def _stream_small_galleries(monkeypatch):
    monkeypatch.setattr(streaming_search, "MIN_STREAMED_PERSON_COUNT", 1)
    monkeypatch.setattr(streaming_search, "MIN_STREAMED_FILE_BYTES", 0)
    monkeypatch.setattr(streaming_search, "PEOPLE_PER_CHUNK", 2)


def create_provider(path, job_count=2):
    return closing(GalleryProvider(path, Session(None, job_count, Observer())))


@pytest.mark.parametrize("job_count", [1, 3])
def test_find_nearest_equals_the_in_memory_search(gallery, job_count):
    execute_sql("DELETE FROM people WHERE id IN (4, 5)")  # leaves one chunk empty
    with create_provider(gallery, job_count) as provider:
        streamed, loaded = (provider.resolve_claim("person-a")[1].search for _ in range(2))
        assert isinstance(streamed, StreamingSearch) and not isinstance(loaded, StreamingSearch)
        with provider.open_gallery() as opened:
            probes = opened.load_embeddings(7)
    for count in (1, 3, len(PERSON_NAMES) + 1):
        results = (search.find_nearest(probes, count) for search in (streamed, loaded))
        for actual, expected in zip(*results, strict=True):
            assert [neighbor.name for neighbor in actual] == [
                neighbor.name for neighbor in expected
            ]
            assert [neighbor.score for neighbor in actual] == pytest.approx(
                [neighbor.score for neighbor in expected], abs=1e-5
            )


def test_streamed_verify_considers_competing_candidates_and_rejections(gallery, monkeypatch):
    recognizer = Recognizer()
    recognizer.enroll(get_sample_path("a"), name="Twin", force=True)
    recognizer.reject("person-b", get_sample_path("b"))
    claims = [(f"person-{letter}", get_sample_path(letter)) for letter in "abc"]
    claims.append(("person-c", get_non_mated_path()))
    recognizer.load()
    expected_rows = [recognizer.verify(*claim) for claim in claims]
    assert [bool(row) for row in expected_rows] == [False, False, True, False]
    assert expected_rows[0].reason_code == "other_person"
    monkeypatch.delattr(TemplateStore, "iterate_blocks")  # so that nothing can load the templates
    assert [Recognizer().verify(*claim) for claim in claims] == expected_rows


def test_streaming_search_refuses_a_gallery_that_was_trained_meanwhile(gallery):
    with create_provider(gallery) as provider, provider.open_gallery() as opened:
        search, probes = provider.resolve_claim("person-a")[1].search, opened.load_embeddings(1)
    Recognizer().train(metric="fisher")
    with pytest.raises(FacecliError, match="run this again"):
        search.find_nearest(probes, 1)
