"""The one owner of rows: their paths, their fields, their writing and their restore.

The rules report each change to a recorder. Each module here has the writer that stands in for one recorder, the types
of the rows that it writes, and the code that builds the state from them again. A row is stored as an array, so the
order of its fields is part of the format.

    floor                 FloorRow          server.py
    retired/NAME          RetiredRow
    farewell/ID           MarkRow
    aside/NAME/INDEX/...  the rows of a job that could not be restored, as they were
    record/NAME           Run               records.py
      NUMBER              GenerationRecord
    job/NAME              JobRow            jobs.py
      child/NUMBER        the job of that generation's workers, with rows like any other
      ending/NUMBER       EndingRow
      launch              MarkRow, once the latest launch has ended
        AGENT             AgentRow
      restarts            RestartsRow       restarts.py
      host/STATE/HOST     HostRow
      host/blame          Blame
      stop                StopRow
      store                                 stores.py
        value/KEY         ValueRow
          INDEX           ValueRow, with what was appended
        item/SERIAL       ItemRow
      reply/SERIAL        LargeReplyRow     sessions.py
      session/ID          SessionRow
        LANE              LaneRow or LargeLaneRow
      generation          GenerationRow     generations.py
        member/RANK       MemberRow
        gone/RANK         GoneRow
        store, pmi        as a job's store; compat/pmi.py lists the keys of the second
        round/SERIAL      RoundRow
          RANK            ArrivalRow

Connections, the join queue and requests that wait for a key have no rows: clients send those again.

To add state that must survive a restart:

- Add a method to the owner's `*Recorder`, and call it. A recorder's methods do nothing, and on a server with a storage
  a writer from here takes its place. So the rules never ask whether rows are kept.
- Add a row type, the writer's method and the restore, and list the path above.
- Free it in `Job.free`, or in `Job._forget_members` if it belongs to the members. If it should keep an idle job, add it
  to `is_empty`.
- Say what must hold of it in `core/invariants.py`.
- Let the restore proof send it (`tests/proof/restore/actions.py`), and compare it in `walk.py`.
- If the last release has the current format, raise `FORMAT_VERSION` in `journal/storage.py`, so that an older server
  refuses the new rows, and add a fixture to `tests/journal/formats/`.
"""
