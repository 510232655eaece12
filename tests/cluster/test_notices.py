def test_a_flood_of_notices_does_not_push_out_an_earlier_one(local):
    local.run(
        "magics = get_ipython().magics_manager.registry['TransferMagics']\n"
        "notices = magics.notebook.api.host.notices\n"
        "notices.extend(['A checkpoint did not arrive.', *map(str, range(100))])"
    )

    assert "A checkpoint did not arrive." in local.on_ranks("pass").lines
