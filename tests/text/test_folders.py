import base64
import gzip
import json
import os
import random
from pathlib import Path

import pytest

import tallylm
from tallylm.text.formats import folders, sources
from tallylm.text.formats.records import Reading

from support import jsonl, read, rows, write

pytestmark = pytest.mark.usefixtures("here")

# Made up here, so that no scanner takes this file for a leak.
NOISE = base64.b64encode(random.Random(0).randbytes(900), b"ab").decode()
BODY = "\n".join(NOISE[start : start + 64] for start in range(0, 640, 64))
KEY = "-----{} OPENSSH PRIVATE KEY-----".format("BEGIN") + f"\n{BODY}\n"
KEY += "-----{} OPENSSH PRIVATE KEY-----\n".format("END")
TOKEN = "ghp" + "_" + NOISE[:36]
PROSE = "We met on the bridge and talked about the weather for a while.\n" * 3

SECRETS = {
    "run.sh": f"{PROSE}PGPASSWORD={NOISE[:4]}9a{NOISE[4:8]} psql -h db\n",
    "connect.md": f"{PROSE}Server=db;User Id=sa;Password=Xk2{NOISE[:6]};\n",
    "signs.md": f"{PROSE}password=!Wi2{NOISE[:6]}\n",
    "request.md": f"{PROSE}Authorization: Bearer 7{NOISE[:31]}\n",
    "prod.env~": "DB_PW=hunter\n",
    "prod.env": "MODE=fast\n",
    "id_ed25519": "anything",
    "server.PEM": "anything",
    "service/credentials.json": "{}",
    "deploy": KEY,
    "account.json": json.dumps({"type": "service_account", "private_key": KEY}),
    "pasted_key.md": PROSE + KEY + PROSE,
    "quoted_key.eml": PROSE + "".join(f"> {line}\n" for line in KEY.splitlines()),
    "pasted_token.txt": f"{PROSE}Use {TOKEN} for the bot.\n{PROSE}",
    "cloud.md": f"{PROSE}id {'AK' + 'IA'}{NOISE[:16].upper()}\n",
    "wifi.md": f"{PROSE}The wifi password: tr0ub4dor-3\n",
    "url.md": f"{PROSE}postgres://app:swordfish@db.internal/shop\n",
    "settings": "# the shop\nDB_HOST=db\nDB_PASSWORD=swordfish\n",
    "start.sh": "#!/bin/sh\nexport SMTP_PASS='sword fish'\nexport PORT=25\n",
    "compose.yml": "db:\n  environment:\n    - POSTGRES_PASSWORD=swordfish\n",
    "aws": f"[default]\naws_secret_access_key = {NOISE[:40]}\n",
    "registry": f"//registry.npmjs.org/:_authToken={NOISE[:30]}\n",
    "docker.txt": json.dumps({"auths": {"registry": {"auth": NOISE[:30]}}}),
    "cluster.yaml": f"users:\n- user:\n    client-key-data: {NOISE[:90]}\n",
    "maven.xml": "<server>\n<password>swordfish</password>\n</server>\n",
    "wp-config.php": "<?php\ndefine('DB_PASSWORD', 'sw0rdfish9');\n",
    "config.py": f'import os\nAPI_KEY = "{NOISE[:24]}"\n',
    "hosts": "machine files.internal login dee password swordfish\n",
    "databases": "db.internal:5432:shop:dee:swordfish\n",
    "export.csv": "name,url,username,password\nmail,mail.internal,dee,swordfish\n",
    "passwords.txt": "mail swordfish\nbank marlin\n",
    "token": "swordfish\n",
    "weather_key.txt": NOISE[:32],
    "packed.txt.gz": gzip.compress(KEY.encode()),
    "windows.txt": b"\xef\xbb\xbfDB_PASSWORD=swordfish\r\nDB_HOST=db\r\n",
}
HARMLESS = {
    "tokens.py": 'eos_token = "<|endoftext|>"\nSORT_KEY = "created_at_v2"\n',
    "tokenizer.yaml": "pad_token: PAD_\n",
    "local.md": f"{PROSE}postgres://postgres:postgres@localhost/db\n",
    "my_shadow.txt": "It goes\nin and out\nwith me\n",
    "passwords.md": "Choose a long password, and never share a token or a secret key.\n",
    "secrets.txt": PROSE,
    "env.py": "import os\npassword = os.environ['DB_PASSWORD']\ntoken = sha256sum\n",
    "login.js": "const password = prompt('Password:');\nlet token = null;\n",
    "howto.md": f"{PROSE}    export API_KEY=your-key-here\n    DB_PASSWORD=<password>\n",
    "urls.md": "Connect to postgres://user:password@localhost/db, or to http://host:8080/a@b.\n",
    "format.md": "A key starts with -----BEGIN RSA PRIVATE KEY----- and then has its body.\n",
    "ci.yml": "env:\n  TOKEN: ${{ secrets.TOKEN }}\n  password: null\n  max_tokens: 4096\n",
    "tokens.txt": "the\nof\nand\n",
    "poem.txt": "The secret: patience\nand a long walk by the sea\nunder a grey sky\n",
    "_index.md": "Welcome\n",
}


@pytest.mark.parametrize("name", SECRETS)
def test_a_credential_is_skipped_in_a_folder_and_read_if_named(name):
    write("notes/a.txt", "fine")
    path = write(f"notes/{name}", SECRETS[name])
    with pytest.warns(tallylm.TallyWarning, match=rf"credentials.*\({name}\)"):
        assert read(Path("notes")) == ["fine"]
    named = read(path, format="text")
    assert named
    assert read([Path("notes"), path], format="text") == ["fine", *named]


@pytest.mark.parametrize("name", HARMLESS)
def test_talk_of_passwords_is_read(name):
    write(f"notes/{name}", HARMLESS[name])
    assert read(Path("notes"), "file") == [HARMLESS[name]]


@pytest.mark.parametrize("chunk", [1000, 1 << 19])
def test_a_large_file_loses_only_the_lines_with_secrets(monkeypatch, chunk):
    monkeypatch.setattr(sources, "CHUNK_BYTES", chunk)
    monkeypatch.setattr(folders, "_SMALL_FILE_BYTES", 1 << 13)
    write("notes/a.txt", PROSE * 50 + KEY + PROSE + f"use {TOKEN}\n")
    with pytest.warns(tallylm.TallyWarning, match="13 lines or records of notes/a.txt.*line 151"):
        assert read(Path("notes"), "file") == [PROSE * 51]
    assert read(Path("notes")) == PROSE.splitlines() * 51


def test_a_record_with_a_secret_is_left_out(beam):
    texts = ["one", TOKEN, "two", KEY, "three"]
    write("chats/a.jsonl", jsonl({"text": text} for text in texts))
    with pytest.warns(tallylm.TallyWarning, match="Left out 2") as caught:
        beam.score_files("chats", "out.csv")
    assert len(caught) == 1
    assert read(Path("out.csv")) == ["one", "two", "three"]
    assert read(Path("chats/a.jsonl"))[1] == TOKEN


def test_a_record_that_assigns_a_password_is_left_out(beam):
    write("in/a.jsonl", jsonl([{"text": f"export DB_PASSWORD=Xk2{NOISE[:6]}"}, {"text": PROSE}]))
    assert beam.score(Path("in")).tokens.tolist() == beam.score(PROSE).tokens.tolist()


@pytest.mark.parametrize("header", ["id,text,created at", "id, text", "id|text"])
def test_a_table_with_no_known_suffix_is_not_scored_raw(beam, header):
    path = write("d.csv.1", f"{header}\n{header.upper()}\n")
    with pytest.raises(tallylm.InputError, match="opens like CSV"):
        beam.score(path)


def test_links_that_leave_a_folder(cli, beam):
    write("notes/a.txt", "a"), write("notes/.private", "hidden")
    write("outside/b.txt", "b"), write("outside/more/c.txt", "c"), write("outside/x.env", "A=1")
    links = {"b.txt": "b.txt", "more": "more", "x.txt": "x.env"}
    for name, target in links.items():
        Path("notes", name).symlink_to(f"../outside/{target}")
    Path("notes/p.txt").symlink_to(".private")
    with pytest.warns(tallylm.TallyWarning, match=r"`follow_links` \(b.txt, more, x.txt\)"):
        assert read(Path("notes")) == ["a"]
    assert read(Path("notes/b.txt")) == ["b"]
    beam.save("m.tally")
    scored = rows(cli("score", "m.tally", "notes", "--follow-links"))
    assert [row["text"] for row in scored] == ["a", "b", "c", "hidden"]


def test_a_folder_of_links_alone_names_the_option():
    write("blobs/1", "a"), Path("snapshot").mkdir()
    Path("snapshot/a.txt").symlink_to("../blobs/1")
    with pytest.raises(tallylm.InputError, match="`follow_links`"):
        read(Path("snapshot"))
    Path("shortcut").symlink_to("blobs")
    assert read(Path("shortcut")) == ["a"]


def test_a_file_that_occurs_twice_is_read_once(beam):
    first, last = write("dup/a.txt", "a"), write("dup/z.txt", "z")
    Path("dup/latest.txt").symlink_to("z.txt")
    os.link(first, "dup/hard.txt")
    with pytest.warns(tallylm.TallyWarning, match="repeats: dup/hard.txt, dup/latest.txt, dup/a"):
        beam.score_files(["dup", first], "out.jsonl")
    assert [row["file"] for row in rows(Path("out.jsonl").read_text())] == [str(first), str(last)]
    assert read([first, *["s"] * 40, first.absolute(), Path("dup")]) == ["a", *["s"] * 40, "z"]


def test_what_jobs_and_programs_leave_in_a_folder():
    write("out/part-0.json", json.dumps([{"text": "a"}], indent=1))
    write("out/part-1.csv", ""), write("out/_SUCCESS", ""), write("out/_temporary/0/p.txt", "b")
    write("out/menu.json", '[{"label": "Open"}]'), write("out/tsconfig.json", '{"strict": true}')
    write("out/book.ipynb", json.dumps({"cells": []}, indent=1))
    found = folders.list_sources(["out"], Reading("line"))
    assert [source.path.name for source in found] == ["part-0.json", "part-1.csv"]
    assert read(Path("out")) == ["a"]
