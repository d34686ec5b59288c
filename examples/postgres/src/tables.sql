-- Each table of the publication, as a `Table` in JSON and then its `Storage`.
SELECT json_build_object(
    'id', class.oid::bigint,
    'name', format('%I.%I', published.schemaname, published.tablename),
    'path', ARRAY[published.schemaname, published.tablename],
    'identity', class.relreplident,
    'columns', ARRAY(
        SELECT json_build_object('name', attname, 'kind', atttypid::bigint)
        FROM pg_attribute
        WHERE attrelid = class.oid AND attname = ANY (published.attnames)
            -- Before 18, `attnames` can list generated columns, although none is ever sent.
            AND (attgenerated = '' OR current_setting('server_version_num')::int >= 180000)
        ORDER BY attnum),
    'key', ARRAY(
        SELECT attname
        FROM pg_index, unnest(indkey) WITH ORDINALITY AS part (attnum, ordinal), pg_attribute a
        WHERE indrelid = class.oid AND indimmediate AND indisvalid AND ordinal <= indnkeyatts
            AND CASE class.relreplident WHEN 'i' THEN indisreplident ELSE indisprimary END
            AND (a.attrelid, a.attnum) = (class.oid, part.attnum)
        ORDER BY ordinal),
    -- The transactions that last changed the catalog rows on which the published rows depend.
    'history', ARRAY(
        SELECT pg_publication.xmin::text::bigint
        UNION SELECT xmin::text::bigint FROM pg_attribute WHERE attrelid = class.oid AND attnum > 0
        UNION SELECT xmin::text::bigint FROM pg_enum WHERE enumtypid = ANY (used.types)
        UNION SELECT part.xmin::text::bigint
            FROM pg_type JOIN pg_attribute part ON attrelid = typrelid
            WHERE pg_type.oid = ANY (used.types) AND attnum > 0
        UNION SELECT xmin::text::bigint
            FROM pg_depend
            WHERE classid = 'pg_class'::regclass AND objid = ANY (ancestry.tables)
                AND refclassid = 'pg_namespace'::regclass
        UNION SELECT xmin::text::bigint FROM pg_inherits WHERE inhrelid = ANY (ancestry.tables)
        UNION SELECT xmin::text::bigint
            FROM pg_publication_rel
            WHERE prpubid = pg_publication.oid AND prrelid = ANY (ancestry.tables)
        UNION SELECT member.xmin::text::bigint
            FROM pg_publication_namespace member JOIN pg_class c ON relnamespace = pnnspid
            WHERE pnpubid = pg_publication.oid AND c.oid = ANY (ancestry.tables)
        ORDER BY 1),
    'toast', class.reltoastrelid::bigint),
    class.relfilenode,
    class.xmin
FROM pg_publication
JOIN pg_publication_tables published USING (pubname)
JOIN pg_namespace ON nspname = published.schemaname
JOIN pg_class class ON (relnamespace, relname) = (pg_namespace.oid, published.tablename),
LATERAL (
    SELECT class.oid || ARRAY(SELECT relid::oid FROM pg_partition_ancestors(class.oid))
) AS ancestry (tables),
-- The types of the table's columns and, recursively, their component types.
LATERAL (
    WITH RECURSIVE found (id) AS (
        SELECT atttypid FROM pg_attribute WHERE attrelid = class.oid AND attnum > 0
        UNION SELECT part FROM found JOIN pg_type outer_type ON outer_type.oid = id, LATERAL (
            VALUES (typelem), (typbasetype)
            UNION SELECT atttypid FROM pg_attribute WHERE attrelid = typrelid AND attnum > 0
            UNION SELECT rngsubtype FROM pg_range WHERE id IN (rngtypid, rngmultitypid)
        ) AS parts (part))
    SELECT array_agg(id) FROM found
) AS used (types)
WHERE pubname = $1
